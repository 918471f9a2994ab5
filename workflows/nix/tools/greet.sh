#!/bin/sh
echo "rank $PODWRIGHT_RANK: $(cat @message@)"
