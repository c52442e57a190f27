"""Reading and writing the files of configs and shapes that belong to no one library."""
