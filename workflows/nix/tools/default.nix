# Bare derivations need no nixpkgs, so this builds offline. Any other derivation works the same way.
let
  make = name: script: derivation {
    inherit name;
    system = builtins.currentSystem;
    builder = "/bin/sh";
    args = [ "-ec" script ];
    PATH = "/usr/bin:/bin";
  };
in
rec {
  message = make "message" ''echo "hello from the closure" > $out'';

  greet = make "greet" ''
    mkdir -p $out/bin
    sed "s|@message@|${message}|" ${./greet.sh} > $out/bin/greet
    chmod +x $out/bin/greet
  '';
}
