#!/bin/sh
# Remakes the demo's clips with espeak-ng and sox: harbour reports about invented ships and ports, whose names Whisper
# cannot know. The test clips pair ships and ports as no training clip does, in a voice that training never hears.
set -eu
cd "$(dirname "$0")"

for split in train test; do
  rm -rf "$split"
  mkdir "$split"
  echo "file_name,transcription" >"$split/metadata.csv"
done

clips=0
say() { # split, voice, text
  clips=$((clips + 1))
  name=$(printf '%02d.ogg' "$clips")
  espeak-ng -v "$2" -s 150 --stdout "$3" | sox -R -v 0.8 - -r 16000 -C 0 "$1/$name"
  echo "$name,$3" >>"$1/metadata.csv"
}

pair=0
for ship in Zorvik Quillon Marnox Tavrel; do
  for port in Brelta Skarn Ondry Velmouth; do
    if [ $((pair % 5)) -eq 0 ]; then
      say test en-us+m3 "$ship is leaving $port"
      say test en-us+m3 "$ship has docked at $port"
    else
      say train en-us "$ship is leaving $port"
      say train en-us+f3 "$ship has docked at $port"
      if [ $((pair % 2)) -eq 0 ]; then
        say train en-us+m2 "$ship has docked at $port"
      else
        say train en-us+m1 "$ship is leaving $port"
      fi
    fi
    pair=$((pair + 1))
  done
done
