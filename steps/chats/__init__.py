"""What one turn of a chat hands on to the next, and how a long chat is compacted."""
