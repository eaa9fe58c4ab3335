"""Speculative decoding: guesses of the next tokens, which one step of the model checks together.

Each position is still drawn as plain decoding would draw it, and a draft is kept only if it is that
very token. So nothing here can change a result, and decisions may rest on the clock.
"""
