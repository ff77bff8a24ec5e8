"""From a trained run to answers about a user's own imagery. `grounder.Grounder` is the way in."""
