"""Results as a web page, a notebook cell or a Model Explorer overlay."""
