"""Sound and transcripts become the inputs and labels of a speech model."""
