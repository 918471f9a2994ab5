# Finds a file's derivations as `nix-build FILE --attr PATH` does, and gives each of them once for each of its outputs.
outputsOf:
{ file, attrPath }:
let
  inherit (builtins) attrValues concatMap elemAt filter foldl' fromJSON isAttrs isFunction isList;
  call = value: if isFunction value || value ? __functor then value { } else value;
  isDerivation = value: isAttrs value && value.type or null == "derivation";

  select = parent: name:
    let value = call parent;
    in if isList value then elemAt value (fromJSON name) else value.${name} or (throw "${file} has no attribute '${name}'");

  isWanted = value: isDerivation value || (isAttrs value && value.recurseForDerivations or false);
  derivationsIn = found:
    let value = call found;
    in
    if isDerivation value then [ value ]
    else if isList value then concatMap derivationsIn value
    else if isAttrs value then concatMap derivationsIn (filter isWanted (attrValues value))
    else [ ];
in
concatMap (drv: map (outputName: drv // { inherit outputName; }) (outputsOf drv))
  (derivationsIn (foldl' select (import file) (fromJSON attrPath)))
