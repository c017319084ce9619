#!/bin/sh
# Arguments: the row's name, its folder, the task's folder and the file of ids. Each step answers 8 more of 40 rightly.
echo "$1" >> "$CALLS"
step=${1#checkpoint-}
right=$(($(cat "$3/easy.txt") + 8 * ${step#base}0 / 10))
for id in $(grep -o '[0-9]*' "$4" | grep . || seq 40); do echo "{\"id\": $id, \"acc\": $((id <= right))}"; done > "$2/samples.jsonl"
