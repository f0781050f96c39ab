"""The state of a review session, independent of the web page that displays it."""
