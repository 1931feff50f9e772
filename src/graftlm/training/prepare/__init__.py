"""The steps that prepare examples. A new file here that has a `@preparation` is found by itself."""
