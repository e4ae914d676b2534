"""From a program to a backend's executable: by compiling, from a file, or from the cache."""
