"""One reader for each kind of source. Each lists what it finds, and decodes no image file."""
