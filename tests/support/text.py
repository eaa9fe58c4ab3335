"""Short ways to ask a `Text` for a chat's ids and for streamed text."""


def chat(text, content):
    return text.encode_chats([[{"role": "user", "content": content}]])[0]


def pieces(text, prompt, tokens):
    """What each token yields, and then what is left at the end."""
    detokenizer = text.detokenizer(prompt)
    return [*map(detokenizer.push, tokens), detokenizer.finish()]


def streamed(text, prompt, tokens):
    return "".join(pieces(text, prompt, tokens))
