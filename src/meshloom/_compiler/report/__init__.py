"""What the compiler has to say about a step."""
