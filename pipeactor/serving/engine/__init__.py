"""From tokens to tokens: the paged KV cache, its scheduler, and sampling."""
