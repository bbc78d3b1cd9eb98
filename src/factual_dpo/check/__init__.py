"""`factual-dpo check`: how often does a model hallucinate, and where?"""
