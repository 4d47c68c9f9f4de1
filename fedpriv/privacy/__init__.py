"""Privacy maths and bookkeeping. Nothing here imports Flower, Ray or torch."""
