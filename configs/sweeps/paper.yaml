# The nine runs of Li et al. (2025), Table 3. Give it your copy of their data (see docs/data.md):
#   jaxntp sweep paper data.train=minimind data.test=lcsts --out sweeps/paper
needs: [data.train]
seeds: [0]
lengths: [64, 128, 256, 512]
runs:
  - {name: miniNTP-1, extends: minintp-1}
  - {name: miniNTP-2, extends: minintp-2}
  - {name: miniNTP-3, extends: minintp-3}
  - {name: miniNTP-4, extends: minintp-4}
  - {name: miniNTP-5, extends: minintp-5}
  - {name: miniNTP-6, extends: minintp-6}
  - {name: miniNTP-7, extends: minintp-7}
  - {name: miniNTP-8, extends: minintp-8}
  - {name: miniNTP-9, extends: minintp-9}
