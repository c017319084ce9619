"""Makes the output's template, tokenizer and processor treat an input as the training run did.

prompt.py          a system prompt, thinking turned off, and a template that a trainer has in its own code
images.py          limits on an image's size
special_tokens.py  the token that ends a turn, and the one that pads
templates.py       reading, rendering and replacing chat templates
"""
