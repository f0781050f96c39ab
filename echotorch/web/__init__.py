"""The review page and the live stream page, which are served to a browser on this machine."""
