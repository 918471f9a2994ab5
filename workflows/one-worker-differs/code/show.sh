#!/bin/sh
echo "rank $PODWRIGHT_RANK has batches of $BATCH"
