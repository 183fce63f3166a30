# Two sample cameras, each a clip in a loop. Anyone who can reach them may watch, and nobody may publish.
rtspAddress: :8554
rtspTransports: [tcp]
rtmp: no
hls: no
webrtc: no
srt: no
authInternalUsers:
  - user: any
    permissions: [{action: read}]
paths:
  entrance: {alwaysAvailable: yes, alwaysAvailableFile: entrance.mp4}
  hall: {alwaysAvailable: yes, alwaysAvailableFile: hall.mp4}
