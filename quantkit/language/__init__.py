"""What is particular to language models: text as samples, and decoders that write one token at a time."""
