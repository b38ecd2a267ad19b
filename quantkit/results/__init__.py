"""What the verbs return. Their fields are public, and so is the JSON made from them."""
