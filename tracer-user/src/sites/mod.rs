//! Where in a library a probe is cheap and safe: bytes in, offsets out.
