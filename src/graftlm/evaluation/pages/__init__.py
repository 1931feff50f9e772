"""Self-contained HTML pages. They load nothing and run no script."""
