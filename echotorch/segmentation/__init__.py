"""The atlas, its fit to a loop, and the model and result that users hold."""
