"""Label formats, one in each module that defines `FORMAT`, and the code that joins their labels with images."""
