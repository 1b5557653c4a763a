"""From users' files to the samples of each step."""
