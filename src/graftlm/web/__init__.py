"""What the server, the app and the rating page share."""
