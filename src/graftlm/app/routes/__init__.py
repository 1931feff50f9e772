"""The routes that the app's page calls. They check a request and save it, and leave slow work to other processes."""
