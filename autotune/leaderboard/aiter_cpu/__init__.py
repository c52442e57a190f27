"""aiter's compiled functions on CPU tensors, for `RunningAiter`. They follow its C++ at the leaderboard's commit."""
