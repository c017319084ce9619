"""Files on a local disk.

digests.py, hashing.py, folder_digests.py       input files and their sha256
memo.py, cache_folder.py                        answers that are remembered in the cache folder
text.py, disk.py, spliced.py                    small helpers to read and write
sink.py, memory.py                              writing large files quickly
staging.py, owners.py, publish.py, removal.py   atomic publishing that is safe between processes. Read in this order
"""
