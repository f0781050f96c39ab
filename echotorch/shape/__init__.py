"""The ventricle's geometry: landmarks, outlines, volumes and the cyclic shape model.

A *shape* is (..., 2P, 2): the endocardium's P landmarks, then the epicardium's.
"""
