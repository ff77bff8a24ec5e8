"""Vision-language models that reason over aerial and satellite images."""
