"""`KeyedIndex`: an ordinary index under the caller's own keys."""
