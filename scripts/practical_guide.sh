#!/usr/bin/env bash
# The recipe of LIBSVM's practical guide, from its raw files. The guide gets 3875/4000 on svmguide1.
#
#     scripts/practical_guide.sh FOLDER/svmguide1 FOLDER/svmguide1.t
set -euo pipefail
train=${1:?name the training file} test=${2:?name the test file}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

jaxsvm scale -s "$work/ranges" "$train" >"$work/train"
jaxsvm scale -r "$work/ranges" "$test" >"$work/test"
best=$(jaxsvm search -q "$work/train" | sed -n 's/^Best: //p')
for flags in "-c 2 -g 2" "$best"; do # the guide's choice, then our own search's
    jaxsvm train -q $flags "$work/train" "$work/model"
    echo "$flags: $(jaxsvm predict "$work/test" "$work/model" "$work/predictions")"
done
