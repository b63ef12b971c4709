"""From an image in a message to its tokens in the prompt, and the patches that a vision tower takes."""
