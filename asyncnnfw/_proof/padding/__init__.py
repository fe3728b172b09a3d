"""Follows the padded axis through a graph, to prove that padding changes no result.

Along that axis a tensor has a head, which must equal the unpadded result, and a tail, which the
padding made. An operator that treats each place alone keeps that true, and the rules for rows show
which those are: here the length takes the part of the rows, and the batch is a size like any other.
An operator that works along the axis is safe only if the tail's values have no effect on it.
"""
