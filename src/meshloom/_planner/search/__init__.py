"""The strategies that a step allows, and the search among them."""
