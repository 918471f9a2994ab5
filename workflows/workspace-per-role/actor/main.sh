#!/bin/sh
echo "the actor's code, as $PODWRIGHT_ROLE"
