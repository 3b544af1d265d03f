"""`emdsl derive`: the derivation as a document, in text, LaTeX, HTML or JSON."""
