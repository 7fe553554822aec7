"""Writers of the files in the output folder."""
