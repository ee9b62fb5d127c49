"""Results as HTML pages. This package imports matplotlib, so import it only when a page is wanted."""
