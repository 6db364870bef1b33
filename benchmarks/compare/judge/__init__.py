"""`Judge`: a model that scores free text, under the comparison's cap and in its recording."""
