"""Results for people to read: as text in `text`, and as pages in `html`."""
