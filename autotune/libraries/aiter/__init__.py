"""aiter, AMD's kernel library. A captured program imports some of these modules, so this one imports nothing."""
