"""Each command as a function from stores to stores."""
