"""The trainers. All of them run `transformers.Trainer`'s loop on token trees."""
