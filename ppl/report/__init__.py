"""Results for people to read: the HTML page, and coloured text for a terminal."""
