#!/bin/sh
echo "the learner's code, as $PODWRIGHT_ROLE"
