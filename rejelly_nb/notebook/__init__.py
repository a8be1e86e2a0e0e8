"""The IPython extension: magics, kernel hooks and the view under each cell."""
