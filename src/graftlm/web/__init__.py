"""What the server, the app and the rating page share: the guard, the start-up, and the parts of their pages."""
