"""The time of every feature through the library, the command and the script, on a small and a large input."""
